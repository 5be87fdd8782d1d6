"""`attach(engine)`. Nothing here imports DeepSpeed before it is handed an engine."""
