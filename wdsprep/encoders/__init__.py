"""The models. Importing a spec costs nothing; a model's library is imported when the spec is bound."""
