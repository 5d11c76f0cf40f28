"""`paring search`: it proposes recipes, and asks the pipeline to try them. It holds no compression code."""
