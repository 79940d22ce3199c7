"""Several nodes on one store. The kernel knows only `Solo`, whose shared form is `Node`."""
