"""Claims from published papers, and the experiments that reproduce them."""
