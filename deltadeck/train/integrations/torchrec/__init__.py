"""What is particular to TorchRec. Imported only by programs that have imported TorchRec."""
