"""llama.cpp and Ollama, which run one GGUF file."""
