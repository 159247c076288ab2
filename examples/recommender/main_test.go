package main

func Example() {
	main()
	// Output: right about 100% of unseen clicks
}
