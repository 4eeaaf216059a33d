"""What can be set. Each option is declared once, and everything else derives from that."""
