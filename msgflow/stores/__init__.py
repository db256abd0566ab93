"""DynamoDB, SQL and in-memory record stores behind one protocol."""
