"""What the pass for recurrent layers needs: reading their loops, and building shorter ones."""
