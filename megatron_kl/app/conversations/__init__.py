"""Turn chats, and prompts with their completions, into token ids and the mask of the assistant's tokens."""

from megatron_kl.app.conversations.encoder import Conversation, Encoder
from megatron_kl.app.conversations.rows import COLUMNS, is_conversation

__all__ = ["COLUMNS", "Conversation", "Encoder", "is_conversation"]
