"""`samebits replay`: recomputes training from its ledger, and checks each step or round."""
