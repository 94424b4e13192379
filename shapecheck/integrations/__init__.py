"""What shapecheck knows of other libraries, in one small file for each."""
