"""Manage run directories and the records that they store."""
