# Only word-swap windows. They need no trials, so any text in any language will do.
enabled: false
function: [windows]
