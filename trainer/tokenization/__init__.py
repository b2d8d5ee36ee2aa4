"""Turns text into token ids, with truncation and loss masks.

Loss masks for supervised fine-tuning (SFT) are made in two places:

- a prompt and its target (completion-only loss): `encode_completions` in loss_masks.py;
- a conversation (assistant-only loss): `ChatTemplate.encode_with_loss_mask` in chat/conversations.py.
"""
