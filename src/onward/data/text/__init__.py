"""Text and chats as tokens: `records` reads the rows, `tokenizing` converts them, and `cache` keeps them."""
