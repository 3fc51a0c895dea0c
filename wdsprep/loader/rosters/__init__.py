"""Which of a dataset's samples an epoch draws on: today, and when a state was saved. This reads only indexes."""
