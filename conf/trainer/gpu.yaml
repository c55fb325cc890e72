# One GPU, with bfloat16 if it has it.
accelerator: cuda
precision: auto
