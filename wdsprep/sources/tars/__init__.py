"""Tars. One that can be seeked is indexed by its headers; any other is streamed."""
