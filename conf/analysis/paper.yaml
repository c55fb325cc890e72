# The filters and thresholds of Chien, Zhang & Honey. Made for a large vocabulary and a good model.
trials: null
compare_trials: 500
known_words_only: true
max_perplexity: 200
z: 5
count_slower_than_window: false
find_counters: false
scored_share: 1
ranking_tokens: null
require_map: true
