"""Files that people edit, read in; readable views, written out."""
