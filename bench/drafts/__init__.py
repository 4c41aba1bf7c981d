"""What drafts gain as a row gets dearer, from a GPU to a CPU."""
