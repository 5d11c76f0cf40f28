"""Code that is shared by `speech` and `seq2seq`, whose models generate text with an encoder and a decoder."""
