"""Saving and loading checkpoints.

`Trainer.save_checkpoint`, in training/trainer.py, copies the tensors off the devices (train_state.py) and
passes them to `CheckpointStore.save` (store.py), whose background thread writes the files (format.py).
"""
