"""Compilation, threading, validation and other services that are independent of speech."""
