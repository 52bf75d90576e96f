"""The process that trains: one trial, a device's many, and which worker a task goes to."""
