"""`compare`: several decoders answer the same requests in the same memory."""
