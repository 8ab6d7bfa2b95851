// This lists the rows that were compared.
showRows();
