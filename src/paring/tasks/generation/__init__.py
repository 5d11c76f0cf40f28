"""What the tasks share whose model generates text with an encoder and a decoder: `speech` and `seq2seq`."""
