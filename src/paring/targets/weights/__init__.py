"""What the targets share whose runtime has its own code for a language model, and so takes its weights alone."""
