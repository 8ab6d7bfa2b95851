"""What people see. Views read, and decide nothing."""
