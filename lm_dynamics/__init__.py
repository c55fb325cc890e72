"""What a recurrent language model learns when, and how its memory is organised."""
