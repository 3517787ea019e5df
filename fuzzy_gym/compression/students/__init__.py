"""The families of students, one to a module, and the training code that they share."""
