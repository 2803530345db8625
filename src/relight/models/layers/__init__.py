"""The layers that families are built from. A layer's attribute path is its tensors' name in the checkpoint."""
