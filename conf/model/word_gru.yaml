cell: gru
