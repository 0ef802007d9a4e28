duration: 1 epoch
model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
lora: {rank: 8, alpha: 16}
loss: onward.losses:Sequence
data:
  train:
    use: ../text_classification/data.py:chats
    part: train
    count: 512
    tokenizer: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  eval:
    test: {use: ../text_classification/data.py:chats, part: test, tokenizer: hf://HuggingFaceTB/SmolLM2-135M-Instruct}
  batch_size: 8
  buckets: 2
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0, clip: 1.0, schedule: {name: linear, warmup: 6 steps}}
eval: {batch_size: 16, max_batches: 4}  # This limits only the loss.
generate: {max_new_tokens: 4, metrics: exact_match, max_examples: 500}
