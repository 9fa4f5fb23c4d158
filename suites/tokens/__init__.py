"""Does the tokenizer keep text whole, and treat special tokens as special tokens?"""
