# Every condition, and enough matched groups for a verdict on each ablation.
conditions: [conjunction, position, sentence, shuffled]
matched_groups: 100
