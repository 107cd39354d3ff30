"""Samples that are more than an image and a target: named fields, masks and several views.

A run on plain pairs imports none of this. See docs/fields.md.
"""
