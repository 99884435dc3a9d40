"""Conversations: from the forms in which people save them, through a chat template, to tokens and targets."""
