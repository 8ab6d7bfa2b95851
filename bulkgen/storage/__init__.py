"""Where files live, locally or on S3, and who may write them."""
