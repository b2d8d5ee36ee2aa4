"""Saving and loading checkpoints.

`Trainer.save_checkpoint`, in training/trainer.py, copies each worker's shards off its devices
(train_state.py) and passes them to `CheckpointStore.save` (store.py). A background thread on each worker then
writes its files (writing.py), and the chief commits them (format.py). loading.py brings them back.
"""
