"""Does the tokenizer keep text whole, and treat markers as markers?"""
