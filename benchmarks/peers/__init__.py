"""`tuned` against stock Flower and a ring all-reduce, on Mininet."""
