"""Each format of the database, and the migrations between them."""
