"""What each operation means: configs, rules and shape inference. Nothing here computes."""
