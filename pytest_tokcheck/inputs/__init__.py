"""The texts and chats that checks try."""
