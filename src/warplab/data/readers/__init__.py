"""One reader for each source format. A reader returns an `ImageSource` and decodes no images."""
