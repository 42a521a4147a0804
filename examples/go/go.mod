module example/hasher

go 1.19
