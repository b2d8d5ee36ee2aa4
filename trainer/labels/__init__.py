"""Label names and ids, and the scan of a training file that finds them."""
