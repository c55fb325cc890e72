# Llama's blocks: rotary attention, RMSNorm and a gated MLP.
family: llama
hidden_size: 128
