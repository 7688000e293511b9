"""Conversations: read their messages, render them with a chat template, and find the turns to train."""
