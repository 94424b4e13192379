"""What the rules about whole scripts share. Such a rule defines `check_script(history)`."""
