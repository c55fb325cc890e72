# Every condition, slow directions, and an ablation that scores every token and reads all its
# matched groups.
conditions: [conjunction, position, sentence, shuffled]
directions: 5
matched_groups: 100
scored_share: 1
ranking_tokens: null
