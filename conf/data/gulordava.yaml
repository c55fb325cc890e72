# Downloaded on first use (CC BY-NC). Its sentences are shuffled, so it has no topics.
path: gulordava
vocab_size: 50001
